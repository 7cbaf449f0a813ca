# Clients never call each other. Each keeps its cut edges, with their far ends as nodes without features.
name: own
