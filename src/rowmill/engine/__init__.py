"""Plans a job, routes its batches and commits the result."""
