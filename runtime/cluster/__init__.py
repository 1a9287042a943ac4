"""Jobs on the workers of a Dask cluster. Only `client.py` and `worker.py` know of Dask."""
