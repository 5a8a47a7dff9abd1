"""Tables and figures, for the terminal, the report and a paper."""
