"""R functions as steps, over Rserve."""
