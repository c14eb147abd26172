"""Files and objects as inputs and outputs, in any format."""
