//! Turning an image file into one that is fit to send to a model.

use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, Limits, Rgb, RgbImage,
    codecs::jpeg::JpegEncoder, metadata::Orientation,
};
use rhizo_actors::ports::Image;

/// Providers scale anything larger down themselves.
const MAX_SIDE: u32 = 1568;

/// A small file can declare an enormous picture.
const MAX_DECODED_BYTES: u64 = 256 << 20;

/// A picture that is larger than this without loss is sent as JPEG.
const MAX_SENT_BYTES: usize = 1 << 20;

/// The format is told from the content, never from a name.
pub(crate) fn prepare(bytes: &[u8]) -> Result<Image, String> {
    let known = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP];
    let format = image::guess_format(bytes).ok().filter(|format| known.contains(format));
    convert(bytes, format.ok_or("it is not a PNG, JPEG or WebP image")?).map_err(|error| match error {
        image::ImageError::Limits(_) => "it has too many pixels; scale it down first".into(),
        error => format!("the image is damaged: {error}"),
    })
}

fn convert(bytes: &[u8], format: ImageFormat) -> ImageResult<Image> {
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    limits.reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder)?;
    if picture.width().max(picture.height()) > MAX_SIDE {
        picture = picture.thumbnail(MAX_SIDE, MAX_SIDE);
    } else if orientation == Orientation::NoTransforms && format != ImageFormat::WebP && bytes.len() <= MAX_SENT_BYTES {
        // Local servers often lack WebP, so that is always converted.
        return Ok(Image::new(format.to_mime_type(), bytes));
    }
    picture.apply_orientation(orientation);
    let mut encoded = Vec::new();
    if format != ImageFormat::Jpeg {
        picture.write_to(Cursor::new(&mut encoded), ImageFormat::Png)?;
        if encoded.len() <= MAX_SENT_BYTES {
            return Ok(Image::new("image/png", &encoded));
        }
        encoded.clear();
    }
    on_white(picture).write_with_encoder(JpegEncoder::new_with_quality(&mut encoded, 85))?;
    Ok(Image::new("image/jpeg", &encoded))
}

/// JPEG has no transparency, and dark text on a clear ground would vanish on black.
fn on_white(picture: DynamicImage) -> DynamicImage {
    if !picture.color().has_alpha() {
        return picture.into_rgb8().into();
    }
    let clear = picture.into_rgba8();
    let blended = RgbImage::from_fn(clear.width(), clear.height(), |x, y| {
        let [red, green, blue, alpha] = clear[(x, y)].0.map(u32::from);
        Rgb([red, green, blue].map(|value| (value * alpha / 255 + 255 - alpha) as u8))
    });
    blended.into()
}
