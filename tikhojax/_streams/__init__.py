"""Routes for rows that are never held: streamed features, and summaries."""
