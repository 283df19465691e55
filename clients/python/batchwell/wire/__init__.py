"""The wire format, shared by client and service. docs/protocol.md is its specification."""
