"""tools/check-gpu. Only `jobs` loads PyTorch or ampc, in processes of its own, so no fault there can stop the check."""
