"""Photos with Ultralytics' pose labels."""
