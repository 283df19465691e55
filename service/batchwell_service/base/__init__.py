"""What every layer uses: options, hashing, sizes, text and the machine."""
