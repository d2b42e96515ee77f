"""Why a plan is as it is, what would make it better, and how it differs from others."""
