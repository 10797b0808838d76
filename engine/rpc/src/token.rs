//! The check of a rank's token.

use subtle::ConstantTimeEq;
use swml_limits::trim_token;

/// The time that this takes tells nothing of the secret but its length.
pub fn token_matches(secret: &str, offered: &str) -> bool {
    trim_token(secret).as_bytes().ct_eq(trim_token(offered).as_bytes()).into()
}

#[test]
fn a_token_matches_as_people_save_it_and_in_no_other_way() {
    for right in ["open sesame", "\u{feff} open sesame \r\n\r\n"] {
        assert!(token_matches("open sesame", right));
    }
    for wrong in ["", "open", "open sesamE", "open sesame!"] {
        assert!(!token_matches("open sesame", wrong), "{wrong}");
    }
}
