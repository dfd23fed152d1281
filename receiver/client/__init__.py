"""An A2A client. It knows no ledger. `client.Client` makes the calls."""
