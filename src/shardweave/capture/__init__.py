"""From the user's Python to a graph, and the guards and audits that keep that graph true."""
