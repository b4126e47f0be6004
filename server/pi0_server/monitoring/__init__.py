"""What an operator sees: metrics, health checks and logs."""
