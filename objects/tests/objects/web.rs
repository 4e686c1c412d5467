//! Web servers of every quality, proxies and certificates.

use std::process::Command;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::lab::{Lab, MIB, assert_denied, assert_fails, list, pattern, read};
use super::mock::{Mock, Reply, Request, hello};
use sstage_files::objects::{Object, Store};

fn serve(handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> (Store, Object, Mock) {
    let lab = Lab::new();
    let mock = Mock::start(&lab, handler);
    let store = lab.open(&format!("{}/a%20b?sig=query-secret", mock.url)).unwrap();
    let object = store.head("a%20b").unwrap().unwrap();
    (store, object, mock)
}

#[test]
fn a_signed_url_is_read_in_ranges_through_a_redirect() {
    let (store, object, mock) = serve(|request| match &*request.target {
        "/a%20b?sig=query-secret" => Reply::redirect("/real"),
        "/real" => hello(request),
        _ => Reply::new(403, ""),
    });
    assert_eq!((object.size, object.is_stream, object.modified), (5, false, Some(1767225600)));
    assert_eq!(read(&store, &object, Some(1..4)).unwrap().unwrap(), b"ell");
    assert_eq!(list(&store, ""), Ok(Vec::new()));
    assert_fails(store.put_bytes("a%20b", b"", false), &["can only be read"]);
    for request in mock.seen() {
        assert_eq!((&*request.method, request.header("accept-encoding")), ("GET", "identity"));
    }
}

#[test]
fn a_server_without_ranges_length_or_validator_gives_a_stream() {
    let servers: [fn(&Request) -> Reply; 4] = [
        |_| Reply::new(200, "hello").with("ETag", "\"1\""),
        |_| Reply::new(200, "hello").with("ETag", "\"1\"").without_length(),
        |request| Reply::range(request, b"hello"),
        |request| Reply::range(request, b"hello").with("ETag", "W/\"1\""),
    ];
    for server in servers {
        let (store, object, _mock) = serve(server);
        assert!(object.is_stream);
        assert_eq!(read(&store, &object, None).unwrap().unwrap(), b"hello");
    }
}

#[test]
fn an_empty_file_is_read() {
    let (store, object, _mock) = serve(|request| Reply::object(request, b"", "1"));
    assert_eq!((object.size, read(&store, &object, None)), (0, Ok(Some(Vec::new()))));
}

#[test]
fn a_broken_stream_starts_over_only_if_it_has_a_version() {
    let broken =
        |request: &Request| Reply::new(200, pattern(MIB)).cut_after(request.number * 400_000);
    let (store, object, _mock) = serve(move |request| broken(request).with("ETag", "\"1\""));
    assert!(read(&store, &object, None).unwrap().unwrap() == pattern(MIB));
    let (store, object, _mock) = serve(broken);
    assert_fails(read(&store, &object, None), &["tells no version"]);
}

#[test]
fn mirrors_with_different_versions_are_never_mixed() {
    let (store, object, _mock) = serve(|request| match request.target.strip_prefix("/mirror") {
        Some(day) => Reply::range(request, b"hello").with("Last-Modified", day_of(day)),
        None => Reply::redirect(if request.number < 4 { "/mirror1" } else { "/mirror2" }),
    });
    assert_eq!(read(&store, &object, Some(0..2)).unwrap().unwrap(), b"he");
    assert_eq!(read(&store, &object, Some(2..5)), Ok(None));
}

fn day_of(mirror: &str) -> &'static str {
    if mirror == "1" { "Thu, 01 Jan 2026 00:00:00 GMT" } else { "Fri, 02 Jan 2026 00:00:00 GMT" }
}

#[test]
fn refusals_are_explained_without_the_query() {
    let lab = Lab::new();
    let mock = Mock::start(&lab, |request| match request.target[1..4].parse() {
        Ok(status) => Reply::new(status, format!("<Code>{}</Code>", request.target)),
        Err(_) => Reply::redirect(&request.target),
    });
    let head = |name: &str| lab.head(&format!("{}/{name}?sig=query-secret", mock.url));
    assert_eq!(head("404"), Ok(None));
    assert_denied(head("403"), &["/403: access is denied", "expired"]);
    assert_fails(head("400"), &["400 Bad Request"]);
    assert_fails(head("circle"), &["redirects more than"]);
}

#[test]
fn the_proxy_variables_count() {
    let mut lab = Lab::new();
    let (proxy, server) = (Mock::start(&lab, hello), Mock::start(&lab, hello));
    let url = format!("{}/file", server.url);
    lab.set("http_proxy", &proxy.url).head(&url).unwrap();
    assert_eq!((&proxy.seen()[0].target, server.seen().len()), (&url, 0));
    lab.set("no_proxy", "127.0.0.1").head(&url).unwrap();
    assert_eq!((proxy.seen().len(), server.seen().len()), (1, 1));
}

#[test]
fn a_private_authority_is_trusted_once_it_is_named() {
    let mut lab = Lab::new();
    let script = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        $new -subj /CN=ca -keyout ca.key -out ca.pem
        $new -subj /CN=server -keyout key.pem -out server.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    let made = Command::new("sh").args(["-ec", script]).current_dir(lab.path("")).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    let chain = vec![CertificateDer::from_pem_file(lab.path("server.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(lab.path("key.pem")).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let tls = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let tls = tls.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
    let mock = Mock::start_with(&lab, Some(tls.into()), Arc::new(hello));
    let url = format!("{}/file", mock.url);

    assert_fails(lab.head(&url), &["is not trusted", "SSL_CERT_FILE"]);
    assert_fails(lab.set("AWS_CA_BUNDLE", "~/typo").head(&url), &["typo is unreadable"]);
    let authority = lab.path("ca.pem").display().to_string();
    for name in ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"] {
        assert!(lab.set(name, &authority).head(&url).unwrap().is_some());
        lab.set(name, "");
    }
    lab.write(
        ".aws/config",
        format!("[default]\nca_bundle = ~/ca.pem\nendpoint_url = {}", mock.url),
    );
    assert!(lab.head("s3://b/k").unwrap().is_some());
}
