"""The result of an audit, and its HTML page and figures."""
