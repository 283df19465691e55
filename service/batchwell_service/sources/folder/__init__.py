"""Images in folders, on a disk or in object storage."""
