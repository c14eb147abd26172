"""HBase tables as inputs and outputs, through a Thrift gateway."""
