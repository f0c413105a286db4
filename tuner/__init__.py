"""The search: workloads, kernel families, strategies, compiling and measuring.

Private to warmtune: names here change without notice. Programs use the routes, the commands or `import warmtune`.
"""
