"""The findings, tables and pages that describe a profiled fit."""
