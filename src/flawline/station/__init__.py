"""The inspection station: verdict rules, the PLC handshake, outputs and the operator page."""
