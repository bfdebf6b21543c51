"""Inspection reports: an HTML page for each part, with its table as CSV and JSON."""
