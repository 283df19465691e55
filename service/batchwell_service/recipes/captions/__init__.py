"""Image features with tokenised captions, for retrieval models of the SCAN family."""
