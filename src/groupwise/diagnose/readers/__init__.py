"""From files to rows of metrics. The content decides the format, because names lie."""
