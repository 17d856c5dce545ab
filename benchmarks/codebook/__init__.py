"""Our quantisers beside their peers: in small autoencoders, and on item embeddings."""
