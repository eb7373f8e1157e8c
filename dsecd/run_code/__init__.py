"""SandboxFusion's `POST /run_code`, served by a process that outlives the daemon."""
