"""An A2A client. It knows no ledger."""
