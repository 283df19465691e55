"""Photos with Ultralytics' labels."""
