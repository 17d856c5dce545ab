"""Multi-interest retrieval beside its peers. README.md here gives the method."""
