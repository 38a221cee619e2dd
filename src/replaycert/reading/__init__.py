"""Reading a store or an export: filters, totals, each run audited as it is shown, and the page."""
