"""Joins the engine, the tiers and the ledger into the public API."""
