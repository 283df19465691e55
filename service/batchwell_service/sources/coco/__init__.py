"""Photos with a COCO-format annotation file."""
