"""The PLC handshake and its protocol adapters."""
