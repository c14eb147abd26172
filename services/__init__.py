"""Real servers for the tests, examples and benchmarks, on 127.0.0.1 only. They are no part of the installed package."""
