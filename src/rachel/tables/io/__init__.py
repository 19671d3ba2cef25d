"""Readers for delimited text, workbooks and Parquet."""
