"""`Loader(workers=)`: the pipeline runs in worker processes, and the trainer's process receives whole batches."""
