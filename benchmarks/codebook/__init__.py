"""`SOMQuantizer` beside vector-quantize-pytorch, inside a small autoencoder."""
