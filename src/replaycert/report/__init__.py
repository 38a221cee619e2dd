"""What a study leaves in its folder: tables, plots and a page."""
