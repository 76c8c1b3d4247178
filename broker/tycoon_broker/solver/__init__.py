"""Plans waiting requests onto hosts and times. It knows nothing of the broker, and reads no clock."""
