//! TLS 1.3 in which both ends prove a raw public key (RFC 7250) that came through Slurm.

use std::collections::HashSet;
use std::sync::Arc;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::Ed25519KeyPair;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

/// It is made for one copy, and never leaves this process.
pub struct Key {
    pair: Arc<CertifiedKey>,
    provider: Arc<CryptoProvider>,
}

impl Key {
    pub fn generate() -> Result<Self, Error> {
        // This is the fastest suite on the processors that clusters have.
        let provider = CryptoProvider {
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
            ..default_provider()
        };
        let secret = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
            .map_err(|_| Error::FailedToGetRandomBytes)?;
        let secret = provider
            .key_provider
            .load_private_key(PrivateKeyDer::Pkcs8(secret.as_ref().to_vec().into()))?;
        let public = secret.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec();
        Ok(Self {
            pair: CertifiedKey::new(vec![public.into()], secret).into(),
            provider: provider.into(),
        })
    }

    pub fn public(&self) -> String {
        BASE64_STANDARD.encode(&self.pair.cert[0])
    }

    /// Each talks only to one who has the secret of one of `keys`.
    pub fn configs(&self, keys: HashSet<String>) -> Result<(ServerConfig, ClientConfig), Error> {
        let known = Arc::new(KnownKeys { keys, provider: self.provider.clone() });
        let mut server = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(known.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(
                self.pair.clone(),
            )));
        let mut client = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(known)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                self.pair.clone(),
            )));
        (server.send_tls13_tickets, client.resumption) = (0, Resumption::disabled());
        Ok((server, client))
    }
}

#[derive(Debug)]
struct KnownKeys {
    keys: HashSet<String>,
    provider: Arc<CryptoProvider>,
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl KnownKeys {
    fn require(&self, key: &CertificateDer) -> Result<(), Error> {
        let is_known = self.keys.contains(&BASE64_STANDARD.encode(key));
        if is_known { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }

    fn verify(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signed, algorithms)
    }
}

impl ServerCertVerifier for KnownKeys {
    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.require(key).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Signed {
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        self.verify(message, key, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

impl ClientCertVerifier for KnownKeys {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.require(key).map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Signed {
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        self.verify(message, key, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
