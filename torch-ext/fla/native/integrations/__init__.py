"""What puts our ops into other libraries' models."""
