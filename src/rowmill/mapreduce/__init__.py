"""Map-reduce with plain Python functions, on the runners and connectors that a Pusher uses."""
