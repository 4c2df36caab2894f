"""What everything else stands on: arrays, status codes and records."""
