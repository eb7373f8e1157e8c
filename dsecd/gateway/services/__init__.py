"""Named services: HTTP that the gateway answers itself, from upstreams that it alone reaches."""
