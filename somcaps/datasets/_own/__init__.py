"""The user's own images: `discover` finds them, and `decode` brings them to one size, in a file on disk."""
