"""HTTP in front of the service. It decodes requests and encodes answers, and decides nothing."""
