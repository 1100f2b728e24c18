//! Reads the fields of X.509 certificates. Nothing here verifies a certificate.

use k8s_openapi::jiff::Timestamp;
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;
use x509_parser::pem::Pem;

/// What some editors put before a file.
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A certificate, and the few fields that operators read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    /// Its DNS subject alternative names, in its own order.
    pub dns_names: Vec<String>,
    /// The common name of its subject.
    pub common_name: Option<String>,
    /// When it becomes valid.
    pub not_before: Timestamp,
    /// When it expires.
    pub not_after: Timestamp,
    /// The whole certificate, in DER.
    pub der: Vec<u8>,
}

impl Certificate {
    /// The certificates in `pem`, up to the first that is malformed. Keys and text between
    /// them are passed over.
    pub fn all_in(pem: &[u8]) -> impl Iterator<Item = Self> {
        let pem = pem.strip_prefix(BYTE_ORDER_MARK).unwrap_or(pem);
        let blocks = Pem::iter_from_buffer(pem).map_while(Result::ok);
        blocks.filter(|block| block.label == "CERTIFICATE").map_while(|block| parse(block.contents))
    }

    /// Parses a DER certificate. `None` if it is malformed.
    pub fn from_der(der: Vec<u8>) -> Option<Self> {
        parse(der)
    }

    /// The certificate as a PEM block.
    pub fn to_pem(&self) -> String {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", &*self.der), config)
    }
}

fn parse(der: Vec<u8>) -> Option<Certificate> {
    let (_, parsed) = parse_x509_certificate(&der).ok()?;
    let names = parsed.subject_alternative_name().ok()?.map(|names| &names.value.general_names);
    let dns_name = |name: &GeneralName| match name {
        GeneralName::DNSName(name) => Some((*name).to_owned()),
        _ => None,
    };
    let dns_names = names.into_iter().flatten().filter_map(dns_name).collect();
    // "Never" is spelled as the end of the year 9999, a day past what a Timestamp holds.
    let [not_before, not_after] = [parsed.validity.not_before, parsed.validity.not_after]
        .map(|time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX));
    let common_name = parsed
        .subject
        .iter_common_name()
        .last()
        .and_then(|name| name.as_str().ok())
        .map(str::to_owned);
    Some(Certificate { dns_names, common_name, not_before, not_after, der })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> rcgen::Certificate {
        rcgen::generate_simple_self_signed(["*.app.test".to_owned(), "10.0.0.1".to_owned()])
            .unwrap()
            .cert
    }

    #[test]
    fn fuzz_der() {
        mc_fuzz::bytes(&[sample().der()], |der| {
            let Some(read) = Certificate::from_der(der.to_vec()) else { return false };
            assert_eq!(Vec::from_iter(Certificate::all_in(read.to_pem().as_bytes())), [read]);
            true
        });
    }

    #[test]
    fn fuzz_pem() {
        let bundle = format!("Subject: a\n{}{}", sample().pem(), sample().pem());
        mc_fuzz::bytes(&[bundle.as_bytes()], |pem| Certificate::all_in(pem).count() > 0);
    }

    #[test]
    fn pem_is_read_as_people_save_it() {
        let pem = sample().pem();
        for saved in
            [pem.replace('\n', "\r\n"), format!("\u{feff}{pem}"), pem.trim_end().to_owned()]
        {
            let names = Certificate::all_in(saved.as_bytes()).map(|read| read.dns_names);
            assert_eq!(Vec::from_iter(names), [["*.app.test"]], "{saved:?}");
        }
    }
}
