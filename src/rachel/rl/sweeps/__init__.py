"""Many runs over settings and seeds, on local cores or a Dask cluster."""
