mod lab;
mod s3;
