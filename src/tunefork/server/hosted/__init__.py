"""Models that a provider runs. Only a request that names one gets here."""
