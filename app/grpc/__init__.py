"""The gRPC transport. `server` is its door, and importing that does not import grpcio."""
