"""How a test's other processes join a cluster that ``start_cluster`` made."""


def environment_for(client):
    """Dask's settings for a client with the same certificate."""
    return {
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": client.security.tls_ca_file,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": client.security.tls_client_cert,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": client.security.tls_client_key,
    }
