"""The gateway: plans epochs, looks ahead through a broker, and forwards frames in order."""
