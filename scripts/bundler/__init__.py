"""The logic of the commands in scripts/. It needs only the standard library, apart from `publish`."""
